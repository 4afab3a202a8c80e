"""The machine's own Chromium, headless. The variable CHROMIUM names one that is not on PATH."""

import base64
import hashlib
import os
import shutil
from contextlib import closing, contextmanager

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")


def _pin(certificate_file):
    key = x509.load_pem_x509_certificate(certificate_file.read_bytes()).public_key()
    encoded = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return base64.b64encode(hashlib.sha256(encoded).digest()).decode()


@contextmanager
def chromium(pinned=None):
    """It accepts the key of the certificate in the file `pinned`, and no other untrusted one."""
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    if program is None:
        raise RuntimeError("This needs Chromium on PATH, such as Debian's package chromium.")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        flags += [f"--ignore-certificate-errors-spki-list={_pin(pinned)}"] if pinned else []
        with closing(playwright.chromium.launch(executable_path=program, args=flags)) as browser:
            yield browser
