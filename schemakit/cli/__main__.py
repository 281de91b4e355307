"""`python -m schemakit.cli`."""

from schemakit.cli import main

raise SystemExit(main())
