# Components for an API behind idemhttp. Paste them under `components` in your own
# document, and refer to them as the sample path does. The manual is http.md.
openapi: 3.1.0
info:
  title: Idempotency components
  version: "1"
paths:
  /v1/loans:
    post:
      summary: A sample guarded operation
      parameters:
        - $ref: "#/components/parameters/IdempotencyKey"
      responses:
        "201":
          description: Created, or the replay of that.
          headers:
            Idempotent-Replayed: { $ref: "#/components/headers/IdempotentReplayed" }
            Idempotency-Original-Request-Id: { $ref: "#/components/headers/IdempotencyOriginalRequestId" }
            Idempotency-Original-Time: { $ref: "#/components/headers/IdempotencyOriginalTime" }
            Idempotency-Expires: { $ref: "#/components/headers/IdempotencyExpires" }
            Idempotency-Stored: { $ref: "#/components/headers/IdempotencyStored" }
            X-Request-Id: { $ref: "#/components/headers/RequestId" }
        "400": { $ref: "#/components/responses/IdempotencyBadRequest" }
        "403": { $ref: "#/components/responses/IdempotencyForbidden" }
        "409": { $ref: "#/components/responses/IdempotencyPending" }
        "410": { $ref: "#/components/responses/IdempotencyResultUnavailable" }
        "413": { $ref: "#/components/responses/IdempotencyBodyTooLarge" }
        "422": { $ref: "#/components/responses/IdempotencyKeyReused" }
        "503": { $ref: "#/components/responses/IdempotencyStoreUnavailable" }
  /v1/requests:
    get:
      summary: What became of your own request. Give a key or a reference.
      parameters:
        - { name: key, in: query, schema: { type: string, minLength: 1, maxLength: 255 } }
        - { name: reference, in: query, schema: { type: string, minLength: 1, maxLength: 1024 } }
      responses:
        "200":
          description: The matching requests, oldest first.
          content:
            application/json:
              schema: { $ref: "#/components/schemas/IdempotencyLookup" }
        "400": { $ref: "#/components/responses/IdempotencyBadRequest" }
        "403": { $ref: "#/components/responses/IdempotencyForbidden" }
        "404": { $ref: "#/components/responses/IdempotencyNotFound" }
        "503": { $ref: "#/components/responses/IdempotencyStoreUnavailable" }
components:
  parameters:
    IdempotencyKey:
      name: Idempotency-Key
      in: header
      required: true # false where Options.RequireKey is not set
      description: >-
        A new value for each operation, such as a UUID, and the same value for each retry of it.
        1 to 255 printable ASCII characters, bare or as a quoted string. A key with a comma must be quoted.
        X-Idempotency-Key is another name for this header.
      schema: { type: string, minLength: 1, pattern: "^[ -~]+$" }
      example: 8e03978e-40d5-43e8-bc93-6894a57f9324
  headers:
    IdempotentReplayed:
      description: Present if the answer is that of an earlier request with this key.
      schema: { type: string, enum: ["true"] }
    IdempotencyOriginalRequestId:
      description: With a replay, the ID of the first request.
      schema: { type: string }
    IdempotencyOriginalTime:
      description: With a replay, when the first request claimed the key.
      schema: { type: string, format: date-time }
    IdempotencyExpires:
      description: With a replay, when the key becomes free again.
      schema: { type: string, format: date-time }
    IdempotencyStored:
      description: Present if this response is real but was not stored. Keep it; a retry may not get it again.
      schema: { type: string, enum: ["false"] }
    IdempotencyMayHaveActed:
      description: Present on an error whose status suggests that nothing happened, though something may have. Keep the key.
      schema: { type: string, enum: ["true"] }
    RequestId:
      description: The ID of this request.
      schema: { type: string }
    RetryAfter:
      description: Seconds to wait. Present only if a retry can help.
      schema: { type: integer, minimum: 0 }
  responses:
    IdempotencyBadRequest:
      description: The key, the reference or the lookup is missing or malformed, or the body did not arrive whole.
      headers:
        Retry-After: { $ref: "#/components/headers/RetryAfter" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyForbidden:
      description: The caller is not identified.
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyNotFound:
      description: No such request is on record. It may still be on its way.
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyPending:
      description: The first request is still running (with Retry-After), or its outcome is unknown or its record damaged (without). Keep the key.
      headers:
        Retry-After: { $ref: "#/components/headers/RetryAfter" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyResultUnavailable:
      description: The operation has finished, as `state` tells, but its response is not kept. Do not repeat it under a new key.
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyBodyTooLarge:
      description: The body is over the limit. Nothing was done.
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyKeyReused:
      description: >-
        The key was used for a different request, and this one did nothing. `state` tells what became of the first.
        Repeat the operation under a new key only if that is `failed`.
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyStoreUnavailable:
      description: >-
        The store is unavailable, or the server has no memory for this request now; `code` tells which.
        This request did nothing. Send it again unchanged, with the same key.
      headers:
        Retry-After: { $ref: "#/components/headers/RetryAfter" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
  schemas:
    IdempotencyCode:
      type: string
      enum:
        - idempotency_key_missing
        - idempotency_key_invalid
        - idempotency_reference_invalid
        - idempotency_body_unreadable
        - idempotency_lookup_invalid
        - idempotency_scope_missing
        - idempotency_not_found
        - idempotency_method_not_allowed
        - idempotency_in_flight
        - idempotency_outcome_unknown
        - idempotency_result_unavailable
        - idempotency_body_too_large
        - idempotency_key_reused
        - idempotency_misconfigured
        - idempotency_store_unavailable
        - idempotency_overloaded
    IdempotencyState:
      type: string
      description: An indeterminate request may have taken effect, so do not send it under a new key. A damaged record has that state too.
      enum: [in-flight, completed, failed, indeterminate]
    IdempotencyProblem:
      type: object
      description: Problem details, RFC 9457.
      required: [title, status, detail, code, retryable, request_id]
      properties:
        type: { type: string, format: uri-reference, description: Present only if the service sets ProblemTypeBase. }
        title: { type: string }
        status: { type: integer }
        detail: { type: string }
        code: { $ref: "#/components/schemas/IdempotencyCode" }
        retryable: { type: boolean, description: Whether the same request with the same key can succeed later. }
        request_id: { type: string }
        state: { $ref: "#/components/schemas/IdempotencyState" }
        original_request_id: { type: string }
        reference: { type: string }
    IdempotencyLookup:
      type: object
      required: [requests]
      properties:
        truncated: { type: boolean }
        requests:
          type: array
          maxItems: 100
          items:
            type: object
            required: [key, state, operation, created_at]
            properties:
              key: { type: string }
              state: { $ref: "#/components/schemas/IdempotencyState" }
              operation: { type: string }
              reference: { type: string }
              original_request_id: { type: string }
              created_at: { type: string, format: date-time }
              expires_at: { type: string, format: date-time }
              status: { type: integer, description: The status of the stored response. }
              location: { type: string, description: The Location of the stored response. }
