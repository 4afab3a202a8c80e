"""Single requests to a console, with no redirect followed and no proxy asked."""

from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import urlencode, urlsplit


def request(link, path, form=None, *, body=None, tls=None, **headers):
    """Gives the response, with its `content`. A form or a body makes it a POST."""
    host = urlsplit(link).netloc
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if form is not None:
        body, headers["Content-Type"] = urlencode(form), "application/x-www-form-urlencoded"
    connection = HTTPSConnection(host, context=tls) if tls else HTTPConnection(host)
    with closing(connection):
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        response.content = response.read()
    return response
