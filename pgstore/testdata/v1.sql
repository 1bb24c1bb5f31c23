SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA golden;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE golden.idemkv_format (
    version integer NOT NULL,
    created_at timestamp with time zone NOT NULL
);
CREATE TABLE golden.idemkv_records (
    revision bigint NOT NULL,
    created_at timestamp with time zone NOT NULL,
    updated_at timestamp with time zone NOT NULL,
    lease_until timestamp with time zone,
    expires_at timestamp with time zone,
    lease_ns bigint NOT NULL,
    retention_ns bigint NOT NULL,
    attempt integer NOT NULL,
    state smallint NOT NULL,
    no_result boolean NOT NULL,
    scope bytea NOT NULL,
    key bytea NOT NULL,
    operation bytea,
    fingerprint bytea NOT NULL,
    fence bytea NOT NULL,
    request_id bytea,
    later_request_ids bytea[],
    reference bytea,
    checkpoint bytea,
    result_type bytea,
    result bytea
)
WITH (autovacuum_vacuum_scale_factor='0.05');
CREATE TABLE golden.idemkv_retentions (
    retention_ns bigint NOT NULL,
    used_until timestamp with time zone NOT NULL
);
INSERT INTO golden.idemkv_format (version, created_at) VALUES (1, '2030-03-17 17:46:40.123456+00');
INSERT INTO golden.idemkv_records (revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns, attempt, state, no_result, scope, key, operation, fingerprint, fence, request_id, later_request_ids, reference, checkpoint, result_type, result) VALUES (4570955666714369105, '2030-03-17 17:46:40.123456+00', '2030-03-17 17:46:40.123456+00', '2030-03-17 17:47:40.123456+00', NULL, 60000000000, 3600000000000, 2, 1, false, '\x6d65726368616e742d31', '\x6b657900ff30', '\x636861726765', '\x92a9fa8765300ab4bdcfdc62f4a4852695d9cf1e7719b1b5ea05e62034a559e0', '\x5b93e9b78bf06f06097b87a794ba4830', '\x6669727374', '{"\\x7365636f6e64"}', '\x6f726465722d31', '\x73656e7400', NULL, NULL);
INSERT INTO golden.idemkv_records (revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns, attempt, state, no_result, scope, key, operation, fingerprint, fence, request_id, later_request_ids, reference, checkpoint, result_type, result) VALUES (3386735726798247779, '2030-03-17 17:46:40.123456+00', '2030-03-17 17:46:40.123456+00', NULL, '2030-03-17 18:46:40.123456+00', 60000000000, 3600000000000, 2, 2, false, '\x6d65726368616e742d31', '\x6b657900ff31', '\x636861726765', '\x002ab24690bacbd132f8dc8393eedbd865ee2ab1e5375bf1ac5b9e2edde81513', '\x4f96e0990a98e8db2272f24b344eb782', '\x6669727374', '{"\\x7365636f6e64"}', '\x6f726465722d31', NULL, '\x746578742f706c61696e', '\x70616964ff');
INSERT INTO golden.idemkv_records (revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns, attempt, state, no_result, scope, key, operation, fingerprint, fence, request_id, later_request_ids, reference, checkpoint, result_type, result) VALUES (7080343148134347286, '2030-03-17 17:46:40.123456+00', '2030-03-17 17:46:40.123456+00', NULL, '2030-03-17 18:46:40.123456+00', 60000000000, 3600000000000, 2, 3, true, '\x6d65726368616e742d31', '\x6b657900ff32', '\x636861726765', '\xa35f7631e673681f1271d6df85f172897f788221db1b8e042c394e4dfd4d50ea', '\x1b5514b24cd070ee22c11c01ff7e4541', '\x6669727374', '{"\\x7365636f6e64"}', '\x6f726465722d31', NULL, NULL, NULL);
INSERT INTO golden.idemkv_records (revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns, attempt, state, no_result, scope, key, operation, fingerprint, fence, request_id, later_request_ids, reference, checkpoint, result_type, result) VALUES (9222055397302765066, '2030-03-17 17:46:40.123456+00', '2030-03-17 17:46:40.123456+00', '2030-03-17 17:46:40.123456+00', NULL, 60000000000, 3600000000000, 2, 4, false, '\x6d65726368616e742d31', '\x6b657900ff33', '\x636861726765', '\xac89f952129887b43b4d7cfa27fa2f81a8abe4fc2292e5eca2292be4174914b9', '\x7dba91a983949a53d4cbda0ac9b2d24a', '\x6669727374', '{"\\x7365636f6e64"}', '\x6f726465722d32', NULL, NULL, NULL);
INSERT INTO golden.idemkv_retentions (retention_ns, used_until) VALUES (86400000000000, '2030-03-17 17:46:50.123456+00');
ALTER TABLE ONLY golden.idemkv_records
    ADD CONSTRAINT idemkv_records_pkey PRIMARY KEY (key, scope);
ALTER TABLE ONLY golden.idemkv_retentions
    ADD CONSTRAINT idemkv_retentions_pkey PRIMARY KEY (retention_ns);
CREATE INDEX idemkv_records_expiry ON golden.idemkv_records USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX idemkv_records_later_request_ids ON golden.idemkv_records USING gin (later_request_ids) WHERE (later_request_ids IS NOT NULL);
CREATE INDEX idemkv_records_open ON golden.idemkv_records USING btree (lease_until) WHERE (lease_until IS NOT NULL);
CREATE INDEX idemkv_records_reference ON golden.idemkv_records USING btree (reference) WHERE ((lease_until IS NULL) AND (reference IS NOT NULL));
CREATE INDEX idemkv_records_request_id ON golden.idemkv_records USING btree (request_id) WHERE ((lease_until IS NULL) AND (request_id IS NOT NULL));
