from schemakit.cli import main

raise SystemExit(main())
