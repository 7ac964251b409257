from gpudeck.limiter.probe.supervisor import main

main()
