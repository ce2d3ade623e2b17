BEGIN TRANSACTION;
CREATE TABLE pharia_store (
    namespace TEXT NOT NULL,
    key TEXT NOT NULL,
    size INTEGER NOT NULL,
    expires DOUBLE PRECISION,
    value TEXT NOT NULL,
    PRIMARY KEY (namespace, key)
);
INSERT INTO "pharia_store" VALUES('local','greeting',100,NULL,'{"text":"Grüße","count":3}');
INSERT INTO "pharia_store" VALUES('local','decided',359,NULL,'[{"role":"user","content":"Refund order 7.","reasoning_content":null,"tool_calls":null,"tool_call_id":null,"images":null},{"role":"assistant","content":null,"reasoning_content":null,"tool_calls":[{"id":"call_0","name":"refund","arguments":{"order":7}}],"tool_call_id":null,"images":null}]');
INSERT INTO "pharia_store" VALUES('local','pharia/approval-1/call_0',151,1.80130320093098139763e+09,'{"call":["refund",{"order":7}],"answer":"Order 7 is refunded."}');
INSERT INTO "pharia_store" VALUES('local','pharia/approval-1.ids',86,NULL,'1');
INSERT INTO "pharia_store" VALUES('local','pharia/approval-1/c00000001',122,1.80130320095998954768e+09,'{"call":["refund",{"order":8}]}');
INSERT INTO "pharia_store" VALUES('local','pending',362,NULL,'[{"role":"user","content":"Refund order 8.","reasoning_content":null,"tool_calls":null,"tool_call_id":null,"images":null},{"role":"assistant","content":null,"reasoning_content":null,"tool_calls":[{"id":"c00000001","name":"refund","arguments":{"order":8}}],"tool_call_id":null,"images":null}]');
CREATE TABLE pharia_store_format (version INTEGER NOT NULL);
INSERT INTO "pharia_store_format" VALUES(1);
CREATE TABLE pharia_store_usage (namespace TEXT PRIMARY KEY, size BIGINT NOT NULL);
INSERT INTO "pharia_store_usage" VALUES('local',1180);
CREATE INDEX pharia_store_by_expiry ON pharia_store (namespace, expires)
;
COMMIT;
