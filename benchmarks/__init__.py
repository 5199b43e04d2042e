"""Speed and memory, as ratios to peers. docs/performance.md has the method and the figures."""
