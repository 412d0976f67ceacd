"""`python -m rarebox`, which is also how torchrun starts it."""

from rarebox.cli import main

main()
