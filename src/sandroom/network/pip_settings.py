"""A script that prints where the host's pip would look for packages, defaults included."""

import json

from pip._internal.commands import create_command
from pip._internal.models.index import PyPI

if __name__ == "__main__":
    options, _ = create_command("install").parse_args([])
    indexes = [] if options.no_index else [options.index_url, *options.extra_index_urls]
    uses_default = any(f"//{PyPI.netloc}/" in index for index in indexes)
    file_hosts = [f"https://{PyPI.file_storage_domain}"] if uses_default else []
    found = {"indexes": indexes, "links": options.find_links, "files": file_hosts}
    print(json.dumps(found | {"is_default": options.index_url.rstrip("/") == PyPI.simple_url}))
