from gpudeck.cli.main import main

# The guard matters: replay's worker processes import this module again.
if __name__ == "__main__":
    main()
