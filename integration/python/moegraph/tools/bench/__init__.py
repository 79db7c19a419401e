"""`moegraph bench`. docs/performance.md has the method, and how to add a suite or a peer."""
