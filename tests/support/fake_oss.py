"""OSS's S3 API over https, with the rules in which it differs from S3. It is also the proxy that leads to it.

With another `create_header` it stands for OBS or COS, which ignore If-None-Match.
"""

import hashlib
import ssl
import threading
import time
import uuid
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tools.servers import write_certificate

HOST = "s3.oss-test.invalid"
BUCKET = "runs"
CUSTOM_DOMAIN = "bucket.team.invalid"


def _xml(**fields):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def _error(status, code):
    return status, {}, f"<Error>{_xml(Code=code, Message=code)}</Error>".encode()


class FakeOss(ThreadingHTTPServer):
    """`faults` are used up in order. Each is a test of the method and the path, and what then goes wrong."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.certificate = write_certificate(folder, HOST, f"{BUCKET}.{HOST}", CUSTOM_DOMAIN)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(self.certificate, folder / "private.key")
        self.lock = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.objects, self.uploads, self.requests, self.faults = {}, {}, [], []
        self.versioned, self.key_id, self.clock = False, "osskey", 0
        self.create_header = "x-oss-forbid-overwrite"
        self.may_list = True

    def handle_error(self, request, client_address):
        pass  # clients hang up in mid-reply on purpose

    def answer(self, method, key, query, headers, body):
        if headers["Host"] not in (f"{BUCKET}.{HOST}", CUSTOM_DOMAIN):
            return _error(403, "SecondLevelDomainForbidden")
        if f"Credential={self.key_id}/" not in headers["Authorization"]:
            return _error(403, "SecurityTokenExpired" if headers["X-Amz-Security-Token"] else "InvalidAccessKeyId")
        if abs(self.clock) > 900:
            return _error(403, "RequestTimeTooSkewed")
        if "aws-chunked" in headers.get("Content-Encoding", "") or headers["X-Amz-Trailer"]:
            return _error(400, "InvalidArgument")
        is_conditional = method in ("PUT", "POST") and (headers["If-None-Match"] or headers["If-Match"])
        if is_conditional and "-oss-" in self.create_header:
            return _error(400, "NotImplemented")
        if not self.may_list and method in ("GET", "HEAD") and key not in self.objects:
            return _error(403, "AccessDenied")
        if "uploads" in query or "uploadId" in query:
            return self._multipart(method, key, query, headers, body)
        if not key:
            return self._list(query)
        if method == "PUT":
            if headers[self.create_header] == "true" and key in self.objects and not self.versioned:
                return _error(409, "FileAlreadyExists")
            return self._keep(key, body, {})
        if method == "DELETE":
            self.objects.pop(key, None)
            return 204, {}, b""
        return self._get(key, headers) if key in self.objects else _error(404, "NoSuchKey")

    def _keep(self, key, body, metadata):
        own = {
            "ETag": f'"{hashlib.md5(body).hexdigest().upper()}"',
            "Last-Modified": formatdate(time.time() + self.clock, usegmt=True),
        }
        self.objects[key] = body, own | metadata
        return 200, own, b""

    def _get(self, key, headers):
        body, own = self.objects[key]
        if headers["If-Match"] not in (None, own["ETag"]):
            return _error(412, "PreconditionFailed")
        first, last = map(int, (headers["Range"] or f"bytes=0-{len(body)}").removeprefix("bytes=").split("-"))
        if last >= len(body):
            return 200, own, body
        return 206, own | {"Content-Range": f"bytes {first}-{last}/{len(body)}"}, body[first : last + 1]

    def _list(self, query):
        prefix, found = query["prefix"], {}
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                found[prefix + folder] = f"<CommonPrefixes>{_xml(Prefix=prefix + folder + slash)}</CommonPrefixes>"
            else:
                found[key] = f"<Contents>{_xml(Key=key, Size=len(self.objects[key][0]))}</Contents>"
        start = int(query.get("continuation-token", 0))
        stop = start + min(int(query.get("max-keys", 100)), 1000)
        more = _xml(IsTruncated=str(stop < len(found)).lower(), NextContinuationToken=stop)
        return (
            200,
            {},
            f"<ListBucketResult>{more}{''.join(list(found.values())[start:stop])}</ListBucketResult>".encode(),
        )

    def _multipart(self, method, key, query, headers, body):
        if method == "GET":
            listed = "".join(
                f"<Upload>{_xml(Key=upload[0], UploadId=name)}</Upload>" for name, upload in self.uploads.items()
            )
            return 200, {}, f"<ListMultipartUploadsResult>{listed}</ListMultipartUploadsResult>".encode()
        if "uploads" in query:
            self.uploads[name := uuid.uuid4().hex] = key, {"x-amz-meta-nonce": headers["x-amz-meta-nonce"]}, {}
            return (
                200,
                {},
                f"<InitiateMultipartUploadResult>{_xml(UploadId=name)}</InitiateMultipartUploadResult>".encode(),
            )
        if query["uploadId"] not in self.uploads:
            return _error(404, "NoSuchUpload")
        if method == "PUT":
            self.uploads[query["uploadId"]][2][int(query["partNumber"])] = body
            return 200, {"ETag": '"PART"'}, b""
        _, metadata, parts = self.uploads.pop(query["uploadId"])
        if method == "POST":
            self._keep(key, b"".join(part for _, part in sorted(parts.items())), metadata)
        return (200, {}, b"<CompleteMultipartUploadResult/>") if method == "POST" else (204, {}, b"")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def date_time_string(self, timestamp=None):
        return formatdate(time.time() + self.server.clock, usegmt=True)

    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.setup()
        self.close_connection = False

    def finish(self):
        super().finish()
        self.request.close()

    def _serve(self):
        server, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        line = f"{self.command} {self.path} {self.headers.get('Range', '')}"
        with server.lock:
            server.requests.append(line)
            fault = server.faults.pop(0)[1] if server.faults and server.faults[0][0] in line else None
            if callable(fault):
                fault()
            query = dict(parse_qsl(url.query, keep_blank_values=True))
            status, headers, reply = (
                _error(*fault)
                if isinstance(fault, tuple)
                else server.answer(self.command, unquote(url.path[1:]), query, self.headers, body)
            )
        self.close_connection = fault in ("lose the reply", "cut the body", "stall")
        if fault == "stall":
            self.rfile.read(1)  # until the client hangs up
        elif fault != "lose the reply":
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(reply)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(
                b"" if self.command == "HEAD" else reply[: len(reply) // 2] if fault == "cut the body" else reply
            )

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = _serve
