import pytest

from firedamp.wire.refusals import classify


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (400, "The input (9 tokens) is longer than the model's context length (8 tokens).", "length"),
        (400, "Input length (9 tokens) exceeds the maximum allowed length (8 tokens).", "length"),
        (400, "The prompt (length 9) is longer than the maximum model length of 8.", "length"),
        (400, '{"error": {"code": "context_length_exceeded"}}', "length"),
        (500, '{"message": "This model\'s maximum context length is 8 tokens", "code": 500}', "length"),
        (413, "Request too large: prompt is too long", "length"),
        (413, "<html><head><title>413 Request Entity Too Large</title></head></html>", "body_size"),
        (413, "", "body_size"),
        (400, "Failed to buffer the request body: length limit exceeded", "body_size"),
        (429, "Request too large on tokens per min (TPM): Limit 30000, Requested 90000", "rate_limit"),
        (429, "Reduce your prompt below the maximum context length of your plan", "rate_limit"),
        (413, '{"error": {"message": "Request too large", "code": "rate_limit_exceeded"}}', "rate_limit"),
        (429, "Queue is full", "overload"),
        (503, '{"object": "error", "message": "The request queue is full.", "code": 503}', "overload"),
        (503, "<html><title>503 Service Temporarily Unavailable</title></html>", "overload"),
        (529, "", "overload"),
        (503, "no healthy upstream", "server"),
        (401, "Too many requests with a bad key", "credentials"),
        (403, "<html><title>403 Forbidden</title></html>", "credentials"),
        (504, "<html><title>504 Gateway Time-out</title></html>", "gateway_timeout"),
        (408, "", "gateway_timeout"),
        (499, "", "abort"),
        (500, "Aborted by AbortReq.", "abort"),
        (500, "Connection aborted.", "server"),
        (502, "<html><title>502 Bad Gateway</title></html>", "server"),
        (400, "Unrecognized request argument: cache_salt", "request"),
        (404, "", "request"),
        (307, "", "request"),
        (200, '{"error": {"message": "no", "code": 400}}', "request"),
        (200, '{"error": {"message": "no", "code": "429"}}', "rate_limit"),
        (200, '{"error": {"message": "no", "code": 503}}', "overload"),
        (200, '{"error": {"message": "exceeds the maximum allowed length", "code": 400}}', "length"),
        (200, '{"error": "Unauthorized"}', "credentials"),
        (200, '{"error": {"message": "no"}}', "server"),
    ],
)
def test_cause(status, error, cause):
    assert classify(status, error) == cause
