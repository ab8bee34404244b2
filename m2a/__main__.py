from m2a.cli import main

raise SystemExit(main())
