"""`python -m mechsteer`, which is also how torchrun and accelerate start the command."""

from mechsteer.cli.main import main

raise SystemExit(main())
