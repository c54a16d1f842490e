"""`python -m shardstream` is the `shardstream` command."""

from shardstream.cli.app import main

if __name__ == "__main__":
    main()
