"""MkDocs hooks for links that leave `docs/`, such as `../CHANGELOG.md`.

Such a link works in the repository as it is. For the site, its target is copied in beside the
pages, and the links between the two are shortened to match.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = "".join(page.content_string for page in files.documentation_pages())
    for target in set(re.findall(r"\]\(\.\./([^)#]+)", pages)):
        files.append(File.generated(config, target, abs_src_path=str(ROOT / target)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)
