"""One file over HTTP, despite a busy server or a connection that drops."""

from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry
from tqdm.auto import tqdm

_RETRY = Retry(total=4, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504))
_CONNECTIONS = 20
_TIMEOUT_SECONDS = 30


def transfer(url: str, path: Path) -> None:
    """Writes the file at `url` to `path`. After a cut, it asks only for the rest."""
    # Ranges count bytes as they are sent, so those must not be compressed.
    headers, version = {"Accept-Encoding": "identity"}, None
    progress = tqdm(desc=url.rpartition("/")[2], unit="B", unit_scale=True)
    with requests.Session() as session, path.open("wb") as file, progress:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        for remaining in reversed(range(_CONNECTIONS)):
            with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
                reply.raise_for_status()
                # A server sends the whole file if it has no ranges, or if the file has changed.
                if reply.status_code != requests.codes.partial_content:
                    file.truncate(file.seek(0))
                    version = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
                    progress.reset(int(reply.headers.get("Content-Length", 0)))
                try:
                    for chunk in reply.iter_content(2**16):
                        progress.update(file.write(chunk))
                    return
                except requests.RequestException:
                    if not remaining:
                        raise
            if version:
                headers |= {"Range": f"bytes={file.tell()}-", "If-Range": version}
