from moegraph.tools.cli import main

raise SystemExit(main())
