nav:
  - Home: index.md
  - glob: tutorial.md
    ignore_no_matches: true
  - glob: guides/
    ignore_no_matches: true
  - reference
  - "*.md"
  - glob: format.md
    ignore_no_matches: true
  - benchmarks.md
  - architecture.md
