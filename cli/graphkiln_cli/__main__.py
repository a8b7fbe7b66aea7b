"""The `graphkiln` command, and `python -m graphkiln_cli`."""

import sys


def main() -> None:
    """Run `check`, which needs no more than `load_session` does, or else any other command."""
    if sys.argv[1:2] == ["check"]:
        from graphkiln_cli.check import check

        sys.exit(check(sys.argv[2:]))
    try:
        import graphkiln_cli.main
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is not installed; without it only `graphkiln check` works")

    graphkiln_cli.main.main()


if __name__ == "__main__":
    main()
