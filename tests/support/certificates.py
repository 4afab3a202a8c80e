"""A certificate authority that lasts for one test."""

from rainband.rpc.certificates import issue


class Authority:
    def __init__(self, folder, name):
        self._folder = folder / name

    def issue(self, name):
        """A certificate for 127.0.0.1, as the TLS arguments of `Client`."""
        *_, certificate, key = issue(self._folder, name, ["127.0.0.1"])
        return {"tls_ca": self._folder / "ca.pem", "tls_cert": certificate, "tls_key": key}
