-- A database as format 1 wrote it.
BEGIN TRANSACTION;
CREATE TABLE findings (
        id TEXT PRIMARY KEY,
        target TEXT NOT NULL,
        source TEXT NOT NULL,
        gate TEXT NOT NULL,
        kind TEXT NOT NULL,
        status TEXT NOT NULL,
        merged_into TEXT,
        hits INTEGER NOT NULL,
        found_at_case INTEGER NOT NULL,
        minimised INTEGER NOT NULL,
        reproduced TEXT NOT NULL,
        violation TEXT NOT NULL,
        cause TEXT NOT NULL,
        depends_on TEXT NOT NULL,
        minimal_case TEXT NOT NULL,
        original_case TEXT NOT NULL,
        environment TEXT NOT NULL,
        first_seen TEXT NOT NULL,
        last_seen TEXT NOT NULL
    );
INSERT INTO "findings" VALUES('0b213df8','demo_softmax','demo_softmax','CMP-03','value','open',NULL,17,9,1,'[3, 3]','{"gate": "CMP-01", "kind": "value", "place": "output 0", "message": "output 0 is wrong: 3 of 3 elements; at [0, 1] expected 0.333333333, got 0.296922743, budget 6.3e-07", "site": "", "location": "", "ratio": 57652.95809271563, "drift": 0.10923177003860468, "backward": false}','{"aspects": [], "places": ["output 0"], "rule": {"conditions": {"N": {"low": 3, "high": null, "modulus": null, "remainder": null, "no_power": true}}}, "by_shape": true, "slight": false}','["N > 2 and N not a power of two"]','{"dims":{"M":1,"N":3},"dtype":"float32","format":1,"seed":12371638,"tensors":{"x":{"values":{"pattern":"constant"}}}}','{"dims":{"M":3,"N":129},"dtype":"float16","format":1,"seed":12371638,"tensors":{"x":{"layout":{"order":[0,1]},"values":{"marks":[{"box":[[16,2147483648]],"value":"-inf"}]}}}}','{"device": "cpu", "fuzzkern": "0.1.0", "python": "3.11.7", "torch": "2.13.0+cpu", "triton": "3.9.0", "platform": "Linux", "harness": "78c6301530a18fbd", "timeout": "10.0", "memory": "2147483648"}','2026-12-25T17:45:14+00:00','2026-12-25T17:45:15+00:00');
CREATE TABLE run_targets (
        run INTEGER NOT NULL REFERENCES runs (id),
        target TEXT NOT NULL,
        source TEXT NOT NULL,
        environment TEXT NOT NULL,
        waivers TEXT NOT NULL,
        seconds REAL NOT NULL,
        counts TEXT NOT NULL,
        features INTEGER NOT NULL,
        corpus INTEGER NOT NULL,
        notes TEXT NOT NULL,
        kernels TEXT NOT NULL,
        unreached TEXT NOT NULL,
        PRIMARY KEY (run, target)
    );
INSERT INTO "run_targets" VALUES(1,'demo_softmax','demo_softmax','{"device": "cpu", "fuzzkern": "0.1.0", "python": "3.11.7", "torch": "2.13.0+cpu", "triton": "3.9.0", "platform": "Linux", "harness": "78c6301530a18fbd"}','{}',8.11317429999689920805e-01,'{"cases": 60, "judged": 60, "CMP-01": 43, "CMP-03": 40, "ORD-01": 22, "ORD-02": 31, "ORD-03": 16, "PRC-01": 43, "PRC-02": 18, "EXC-01": 4, "RES-01": 60, "RES-02": 60, "LAY-01": 20, "MEM-01": 60, "MEM-02": 31, "MEM-03": 60, "RUN-01": 60, "RUN-02": 60, "unconfirmed": 0, "unexamined": 0}',21,12,'{}','{"softmax_kernel": "interpreter"}','{"softmax_kernel:18:mask:none": ["harnesses/demo_softmax.py", 18, "row = tl.load(x + offsets, mask=columns < width, other=0.0).to(tl.float32)  # The mistake."], "softmax_kernel:20:mask:none": ["harnesses/demo_softmax.py", 20, "tl.store(y + offsets, weights / tl.sum(weights, 0), mask=columns < width)"]}');
CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        started TEXT NOT NULL,
        ended TEXT,
        seed TEXT NOT NULL,
        settings TEXT NOT NULL
    );
INSERT INTO "runs" VALUES(1,'2026-12-25T17:45:13+00:00','2026-12-25T17:45:15+00:00','1','{"seed": 1, "seconds": null, "cases": 60, "workers": 1, "compilers": 0, "max_findings": null, "guided": true, "repeat_share": 0.125, "battery": false, "limits": {"timeout": 10.0, "memory": 2147483648, "arch": ""}}');
CREATE INDEX findings_by_target ON findings (target);
COMMIT;
PRAGMA user_version = 1;
