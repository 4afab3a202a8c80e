"""A cluster's own certificate authority, and the certificates that it signs."""

import datetime
import ipaddress
import os
import re
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from rainband.errors import SpecError

_AUTHORITY_DAYS = 3_650
_HOST_NAME = re.compile(r"(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)
_FILE_STEM = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


def issue(folder: Path, name: str, hosts: Sequence[str], days: int = 825) -> list[Path]:
    """Writes `NAME.pem` and `NAME.key`, and the authority if the folder has none yet.

    Gives the files that it wrote. Nothing is ever replaced.
    """
    if not _FILE_STEM.fullmatch(name) or name == "ca":
        raise SpecError(f"{name!r} cannot name a certificate; use letters and digits, and not ca")
    names = [_alternative_name(host) for host in hosts]
    files = [folder / f"{name}.pem", folder / f"{name}.key"]
    if taken := [path for path in files if os.path.lexists(path)]:
        raise SpecError(f"{taken[0]} exists already; remove it, or choose another --name")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(os.path.lexists(folder / each) for each in ("ca.pem", "ca.key")):
            files = _create_authority(folder) + files
        authority, signer = _read_authority(folder)
        key = ec.generate_private_key(ec.SECP256R1())
        usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if names:  # without any, gRPC would take the certificate's own name for a host's
            usages.append(ExtendedKeyUsageOID.SERVER_AUTH)
        builder = (
            _builder(_subject(name), authority.subject, key, days, is_authority=False)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
            )
        )
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        _write(folder, name, builder.sign(signer, hashes.SHA256()), key)
    except OSError as error:
        raise SpecError(f"cannot use {error.filename}: {error.strerror}") from None
    return files


def write_secret(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


def _create_authority(folder: Path) -> list[Path]:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = _subject(f"Rainband CA {os.urandom(4).hex()}")
    builder = _builder(subject, subject, key, _AUTHORITY_DAYS, is_authority=True)
    _write(folder, "ca", builder.sign(key, hashes.SHA256()), key)
    return [folder / "ca.pem", folder / "ca.key"]


def _read_authority(folder: Path) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    try:
        certificate = x509.load_pem_x509_certificate((folder / "ca.pem").read_bytes())
        key = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey) and (
            key.public_key() == certificate.public_key()
        ):
            return certificate, key
    except (ValueError, TypeError):
        pass
    raise SpecError(f"ca.pem and ca.key in {folder} are not a pair that rainband certs made")


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    days: int,
    is_authority: bool,
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        **dict.fromkeys((*unused, "encipher_only", "decipher_only"), False),
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # clocks differ
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if _HOST_NAME.fullmatch(host):
            return x509.DNSName(host.lower())
    raise SpecError(f"{host!r} is not a host name or an IP address; leave out any port")


def _write(
    folder: Path, name: str, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey
) -> None:
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    write_secret(folder / f"{name}.key", key.private_bytes(pem, form, serialization.NoEncryption()))
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
