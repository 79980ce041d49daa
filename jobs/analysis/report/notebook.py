"""Displays a report in a notebook."""

import html

from ctr_models.common import files


def embed_report(location: str) -> str:
    """Return an inline frame with the HTML file at `location`, which isolates its CSS from the notebook's."""
    document = html.escape(files.read_bytes(location).decode())
    style = "width: 100%; height: 720px; border: 0"
    return f'<iframe title="Clickmill report" sandbox style="{style}" srcdoc="{document}"></iframe>'
