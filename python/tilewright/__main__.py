"""`python -m tilewright`."""

from .cli import main

raise SystemExit(main())
