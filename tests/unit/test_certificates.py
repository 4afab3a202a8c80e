import ipaddress

import pytest
from cryptography import x509
from cryptography.x509 import verification

from rainband import SpecError
from rainband.rpc.certificates import issue


def read(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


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
