"""The MkDocs site: its plugin, its generated references, and building it for any folder of runbooks."""
