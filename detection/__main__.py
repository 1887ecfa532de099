"""`python -m detection` is the `minidl` command, for a checkout that is not installed."""

from detection.cli import main

raise SystemExit(main())
