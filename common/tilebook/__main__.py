from tilebook.cli import main

raise SystemExit(main())
