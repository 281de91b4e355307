# `make docs` builds the site with Zensical. The navigation is in docs/.nav.yml.
site_name: schemakit
site_description: Validated state, durable threads and a small agent runtime for LangGraph.
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

extra_css: [site.css]

validation:
  invalid_links: true
  invalid_link_anchors: true

plugins:
  - search
  - awesome-nav
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
