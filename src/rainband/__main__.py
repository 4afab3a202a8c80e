"""`python -m rainband`."""

from rainband.cli import main

if __name__ == "__main__":
    main()
