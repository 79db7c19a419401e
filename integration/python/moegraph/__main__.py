from moegraph.cli import main

raise SystemExit(main())
