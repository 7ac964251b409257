from gpudeck.cli.main import main

main()
