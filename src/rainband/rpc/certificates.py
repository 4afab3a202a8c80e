"""A cluster's own certificate authority, and the certificates that it signs."""

import datetime
import hashlib
import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from rainband.errors import SpecError
from rainband.rpc.address import MACHINE_DOMAIN

DAYS = 825
"""The longest life of a server's certificate that Apple's systems accept."""
_AUTHORITY_DAYS = 3_650
_PEM = serialization.Encoding.PEM
_HOST_NAME = re.compile(r"(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)
_FILE_STEM = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def read(cls, certificate_file: Path, key_file: Path) -> "Authority":
        with _using_files(), suppress(ValueError, TypeError):
            certificate = x509.load_pem_x509_certificate(certificate_file.read_bytes())
            key = serialization.load_pem_private_key(key_file.read_bytes(), None)
            fits = key.public_key() == certificate.public_key()
            if fits and isinstance(key, ec.EllipticCurvePrivateKey):
                return cls(certificate, key)
        raise SpecError(
            f"{certificate_file} and {key_file} are not a pair that rainband certs made"
        )

    @property
    def pem(self) -> str:
        return self.certificate.public_bytes(_PEM).decode()

    def sign(self, name: str, public_key: bytes, hosts: Sequence[str], days: int = DAYS) -> bytes:
        """The key and the certificate are in PEM format."""
        usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if hosts:  # without any, gRPC would take the certificate's own name for a host's
            usages.append(ExtendedKeyUsageOID.SERVER_AUTH)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        builder = (
            _builder(_subject(name), self.certificate.subject, _load(public_key), days, False)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(issuer, critical=False)
        )
        if names := [_alternative_name(host) for host in hosts]:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM)

    def for_browsers(self, hosts: Sequence[str]) -> str:
        """This CA, in PEM format, in a form that can vouch for no other hosts.

        The CA itself has no such limit, since callers keep it while the cluster's hosts change.
        Both have one name and one key, so a certificate for these hosts is good under either.
        """
        subject = self.certificate.subject
        builder = (
            _builder(subject, subject, self.key.public_key(), _AUTHORITY_DAYS, is_authority=True)
            .add_extension(_constraints(hosts), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        )
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM).decode()


def issue(folder: Path, name: str, hosts: Sequence[str], days: int = DAYS) -> list[Path]:
    """Writes `NAME.pem` and `NAME.key`, and the authority if the folder has none yet.

    Gives the files that it wrote. Nothing is ever replaced.
    """
    if not _FILE_STEM.fullmatch(name) or name == "ca":
        raise SpecError(f"{name!r} cannot name a certificate; use letters and digits, and not ca")
    for host in hosts:
        _alternative_name(host)
    files = [folder / f"{name}.pem", folder / f"{name}.key"]
    if taken := [path for path in files if os.path.lexists(path)]:
        raise SpecError(f"{taken[0]} exists already; remove it, or choose another --name")
    authority = [folder / "ca.pem", folder / "ca.key"]
    with _using_files():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(map(os.path.lexists, authority)):
            _create_authority(folder)
            files = authority + files
        private, public = new_key()
        _write(folder, name, Authority.read(*authority).sign(name, public, hosts, days), private)
    return files


def new_key() -> tuple[bytes, bytes]:
    """Its private and its public half, in PEM format."""
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return _private_pem(key), key.public_key().public_bytes(_PEM, form)


def name_of_key(public_key: bytes) -> str:
    """All that a joined machine is certified for. No other key is given the same."""
    return hashlib.sha256(public_key).hexdigest()[:32] + MACHINE_DOMAIN


def machine_name_in(certificate_file: Path) -> str:
    """Empty unless it is a joined machine's."""
    return next((host for host in hosts_in(certificate_file) if host.endswith(MACHINE_DOMAIN)), "")


def hosts_in(certificate_file: Path) -> list[str]:
    """Empty if it names none or is no certificate."""
    with _using_files(), suppress(ValueError, x509.ExtensionNotFound):
        certificate = x509.load_pem_x509_certificate(certificate_file.read_bytes())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        return [str(name.value) for name in names.value]
    return []


def write_secret(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


@contextmanager
def _using_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(f"cannot use {error.filename}: {error.strerror}") from None


def _create_authority(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = _subject(f"Rainband CA {os.urandom(4).hex()}")
    builder = _builder(subject, subject, key.public_key(), _AUTHORITY_DAYS, is_authority=True)
    _write(folder, "ca", builder.sign(key, hashes.SHA256()).public_bytes(_PEM), _private_pem(key))


def _load(public_key: bytes) -> ec.EllipticCurvePublicKey:
    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(public_key)
        if isinstance(key, ec.EllipticCurvePublicKey):
            return key
    raise SpecError("the public key must be of an elliptic curve, and in PEM format")


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    days: int,
    is_authority: bool,
) -> x509.CertificateBuilder:
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)  # clocks differ
    # Apple counts that day too, and the last second.
    life = datetime.timedelta(days=days if days == DAYS else days + 1, seconds=-1)
    unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        **dict.fromkeys((*unused, "encipher_only", "decipher_only"), False),
    )
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + life)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
    )


def _constraints(hosts: Sequence[str]) -> x509.NameConstraints:
    """A kind of name that is not mentioned would be free, and a domain stands for all below it."""
    names = [_alternative_name(host) for host in hosts]
    named = [name.value for name in names if isinstance(name, x509.DNSName)]
    domains = [name.removeprefix("*.") for name in named]
    networks = [ipaddress.ip_network(n.value) for n in names if isinstance(n, x509.IPAddress)]
    bare = [top for top in domains if not any(name.endswith(f".{top}") for name in named)]
    everywhere = [] if networks else [ipaddress.ip_network(n) for n in ("0.0.0.0/0", "::/0")]
    permitted = [*map(x509.DNSName, domains or ["invalid"]), *map(x509.IPAddress, networks)]
    excluded = [*(x509.DNSName(f".{top}") for top in bare), *map(x509.IPAddress, everywhere)]
    return x509.NameConstraints(permitted, excluded or None)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if _HOST_NAME.fullmatch(host):
            return x509.DNSName(host.lower())
    raise SpecError(f"{host!r} is not a host name or an IP address; leave out any port")


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _write(folder: Path, name: str, certificate: bytes, key: bytes) -> None:
    write_secret(folder / f"{name}.key", key)
    (folder / f"{name}.pem").write_bytes(certificate)
