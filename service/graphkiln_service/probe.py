"""A container's health check: exit with 0 if the service on this host is ready."""

import os
import sys

import httpx


def main() -> str | None:
    scheme = "https" if os.environ.get("GRAPHKILN_TLS_CERT") else "http"
    url = f"{scheme}://127.0.0.1:{os.environ.get('GRAPHKILN_PORT') or 8000}/readyz"
    try:
        # The certificate is for the service's public name, and nothing secret is sent.
        answer = httpx.get(url, verify=False, trust_env=False)
    except httpx.HTTPError as error:
        return f"{url}: {error}"
    return None if answer.is_success else answer.text


if __name__ == "__main__":
    sys.exit(main())
