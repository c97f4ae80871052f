# What Drydock's own site shares with those that `drydock docs` builds. Nothing here loads from another host.
theme:
  name: material
  font: false
  logo: assets/drydock/logo.svg
  favicon: assets/drydock/logo.svg
  features: [content.code.copy, content.tabs.link, navigation.footer, navigation.indexes, navigation.top, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: custom
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: custom
      toggle: {icon: material/weather-sunny, name: Switch to light}
extra_css: [assets/drydock/site.css]
extra:
  generator: false
  # Unless a name here contains iframe-worker, the offline plugin adds one from a CDN.
  polyfills: [assets/drydock/iframe-worker.js]
plugins:
  search: {}
  offline: {}
markdown_extensions:
  admonition: {}
  def_list: {}
  md_in_html: {}
  tables: {}
  toc: {permalink: true, toc_depth: 3}
  pymdownx.details: {}
  pymdownx.highlight: {}
  pymdownx.superfences: {preserve_tabs: true}
  pymdownx.tabbed: {alternate_style: true}
