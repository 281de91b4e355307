nav:
  - Home: index.md
  - tutorial.md
  - guides
  - reference
  - format.md
  - benchmarks.md
  - architecture.md
