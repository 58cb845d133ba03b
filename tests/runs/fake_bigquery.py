"""A small BigQuery on loopback, for what the emulator lacks: size limits, refusals and faults. It keeps duplicates."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _error(status, reason):
    return status, {"error": {"code": status, "message": reason, "errors": [{"reason": reason, "message": reason}]}}


class FakeBigQuery:
    def __init__(self):
        self.datasets, self.schemas, self.rows = set(), {}, {}
        self.requests = 0
        self.inserts = []
        """The rows and bytes of each streaming request."""
        self.faults = []
        """What the next streaming requests meet: (status, reason), or "lost reply"."""
        self.down = None
        self.refuse = lambda row: None

    def __enter__(self):
        fake, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with lock:
                    answer = fake.answer(self.command, self.path.split("?")[0].split("/")[4:], body)
                if answer:
                    content = json.dumps(answer[1]).encode()
                    self.send_response(answer[0])
                    self.send_header("Content-Length", str(len(content)))
                    self.end_headers()
                    self.wfile.write(content)

            do_GET = do_POST = handle_any

            def log_message(self, *arguments):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.server.shutdown()
        self.server.server_close()

    def ids(self, table="team.bench.run_summary"):
        return sorted(row["run_id"] for row in self.rows.get(table, ()))

    def answer(self, method, path, body):
        self.requests += 1
        if self.down:
            return _error(*self.down)
        content = json.loads(body or "{}")
        match method, *path:
            case "GET", project, "datasets", dataset if (project, dataset) in self.datasets:
                return 200, {"datasetReference": {"projectId": project, "datasetId": dataset}}
            case "POST", project, "datasets":
                self.datasets.add((project, content["datasetReference"]["datasetId"]))
                return 200, content
            case "POST", project, "datasets", dataset, "tables" if (project, dataset) in self.datasets:
                name = f"{project}.{dataset}.{content['tableReference']['tableId']}"
                self.schemas[name], self.rows[name] = content, []
                return 200, content
            case "GET", project, "datasets", dataset, "tables", table if f"{project}.{dataset}.{table}" in self.schemas:
                return 200, self.schemas[f"{project}.{dataset}.{table}"]
            case "POST", project, "datasets", dataset, "tables", table, "insertAll":
                return self.insert(f"{project}.{dataset}.{table}", content, len(body))
            case "POST", project, "queries":
                return self.query(content)
        return _error(404, "notFound")

    def insert(self, table, request, size):
        self.inserts.append((len(request["rows"]), size))
        fault = self.faults.pop(0) if self.faults else None
        if size > 10_000_000 or isinstance(fault, tuple):
            return _error(*(fault or (400, "badRequest")))
        columns = {field["name"] for field in self.schemas[table]["schema"]["fields"]}
        errors = []
        for index, row in enumerate(each["json"] for each in request["rows"]):
            if reason := "invalid" if row.keys() - columns else self.refuse(row):
                errors.append({"index": index, "errors": [{"reason": reason, "message": f"it is {reason}"}]})
            else:
                self.rows[table].append(row)
        return None if fault else (200, {"insertErrors": errors})

    def query(self, request):
        names, table, key = re.match(r"SELECT (.*) FROM `(.*?)`(?: WHERE `(\w+)`)?", request["query"]).groups()
        if table not in self.schemas:
            return _error(404, "notFound")
        fields = [
            each for each in self.schemas[table]["schema"]["fields"] if names == "*" or f"`{each['name']}`" in names
        ]
        # Times go back as text, which spares this server BigQuery's own way of writing them.
        fields = [each | {"type": "STRING"} if each["type"] == "TIMESTAMP" else each for each in fields]
        rows = self.rows[table]
        if key:
            wanted = {each["value"] for each in request["queryParameters"][0]["parameterValue"]["arrayValues"]}
            rows = [row for row in rows if row[key] in wanted]
        cells = [{"f": [{"v": str(row[f["name"]]) if f["name"] in row else None} for f in fields]} for row in rows]
        return 200, {"jobComplete": True, "schema": {"fields": fields}, "rows": cells, "totalRows": str(len(rows))}
