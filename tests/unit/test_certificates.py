import datetime
import ipaddress
import ssl
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.x509 import verification

from rainband import SpecError
from rainband.hosting import head
from rainband.rpc.address import Address
from rainband.rpc.certificates import Authority, issue


def read(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def is_trusted(ca, certificate, key, host):
    """Whether OpenSSL, trusting only `ca`, takes the certificate for that host."""
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(certificate, key)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller = ssl.create_default_context(cadata=ca).wrap_bio(down, up, server_hostname=host)
    try:
        for side in (caller, server.wrap_bio(up, down, server_side=True)):
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
        caller.do_handshake()
    except ssl.SSLCertVerificationError:
        return False
    return True


@pytest.mark.parametrize(
    ("hosts", "own"),
    [
        (["head.test", "10.0.0.5", "::1"], ["head.test", "10.0.0.5", "::1"]),
        (["head.test"], ["head.test"]),
        (["10.0.0.5"], ["10.0.0.5"]),
        (["head.test", "*.head.test"], ["head.test", "a.head.test"]),
    ],
)
def test_the_ca_for_browsers_vouches_for_its_hosts_and_no_others(tmp_path, hosts, own):
    ca, ca_key, *pair = issue(tmp_path, "head", hosts)
    limited = Authority.read(ca, ca_key).for_browsers(hosts)
    assert all(is_trusted(limited, *pair, host) for host in own)
    for number, host in enumerate({"bank.test", "a.head.test", "10.0.0.6", "fd00::1"} - {*own}):
        pair = issue(tmp_path, f"other-{number}", [host])
        assert is_trusted(ca.read_text(), *pair, host)
        assert not is_trusted(limited, *pair, host), host


def test_a_head_gets_a_certificate_that_apple_accepts_for_its_new_name_from_its_old_ca(tmp_path):
    ca = issue(tmp_path, "head", ["old.test"], days=826)[0].read_text()
    security = head.certify(tmp_path, "new.test", Address("0.0.0.0", 0))
    assert is_trusted(ca, security.tls_cert, security.tls_key, "new.test")
    certificate = read(security.tls_cert)
    life = certificate.not_valid_after_utc - certificate.not_valid_before_utc
    assert datetime.timedelta(days=824) < life < datetime.timedelta(days=825)


def test_a_certificate_for_one_day_is_valid_for_that_day(tmp_path):
    end = read(issue(tmp_path, "node", ["head"], days=1)[2]).not_valid_after_utc
    assert end - datetime.datetime.now(datetime.UTC) > datetime.timedelta(hours=23)


def test_later_certificates_share_the_authority_and_hold_only_their_hosts(tmp_path):
    ca, ca_key, caller, _ = issue(tmp_path, "first", [])
    usages = read(caller).extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    assert list(usages) == [x509.ExtendedKeyUsageOID.CLIENT_AUTH]
    certificate, key = issue(tmp_path, "second", ["Head", "*.servers.test", "10.0.0.5"])
    policy = verification.PolicyBuilder().store(verification.Store([read(ca)]))
    address = x509.IPAddress(ipaddress.ip_address("10.0.0.5"))
    for name in (x509.DNSName("head"), x509.DNSName("a.servers.test"), address):
        policy.build_server_verifier(name).verify(read(certificate), [])
    with pytest.raises(verification.VerificationError):
        policy.build_server_verifier(x509.DNSName("other")).verify(read(certificate), [])
    assert {path.stat().st_mode & 0o777 for path in (ca_key, key)} == {0o600}


@pytest.mark.parametrize(
    ("name", "host", "message"),
    [
        ("node", "head", "exists already"),
        ("ca", "head", "cannot name a certificate"),
        ("../up", "head", "cannot name a certificate"),
        ("new", "head:7470", "leave out any port"),
        ("new", "head", "ca.key: No such file"),
    ],
)
def test_a_refusal_changes_no_file(tmp_path, name, host, message):
    issue(tmp_path, "node", ["head"])
    (tmp_path / "ca.key").unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SpecError, match=message):
        issue(tmp_path, name, [host])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
