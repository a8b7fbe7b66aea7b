"""`python -m graphkiln_cli`."""

from graphkiln_cli.main import main

if __name__ == "__main__":
    main()
