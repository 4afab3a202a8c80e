"""A cluster that others can join, on loopback, with a user named ada and one named bo."""

import ssl
from functools import partial

import pytest

import rainband
from rainband.calls.admission import redeem
from rainband.rpc.invitation import Invitation
from rainband.security import Security
from tests.support.web import request


class Team:
    def __init__(self, cluster):
        self.cluster, self.admin = cluster, cluster.client()
        self.tokens = {name: self.admin.add_user(name) for name in ("ada", "bo")}
        self.ada, self.bo = map(self.client, self.tokens.values())
        trust = ssl.create_default_context(cafile=cluster.tls_ca)
        self.request = partial(request, cluster.console_link(), tls=trust)

    def security(self, token):
        return Security(token, tls_ca=self.cluster.tls_ca)

    def client(self, token):
        return rainband.Client(self.cluster.address, security=self.security(token))

    def enrol(self, name, invitation=None):
        """Gives a machine's token."""
        parsed = Invitation.parse(invitation or self.admin.invite())
        return redeem(parsed, self.cluster.tls_ca, name)

    def sign_in(self, token):
        """Gives the headers with which that browser's requests come."""
        ours = {"Sec_Fetch_Site": "same-origin"}
        cookie = self.request("/sign-in", {"token": token}, **ours).headers["Set-Cookie"]
        return ours | {"Cookie": cookie.partition(";")[0]}


@pytest.fixture(scope="package")
def team():
    with rainband.LocalCluster(1, 1, listen="127.0.0.1:0", http_port=0) as cluster:
        team = Team(cluster)
        with team.admin, team.ada, team.bo:
            yield team
