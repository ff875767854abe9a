"""Providers' errors as a status, headers and a body. Each has the form of the source beside it, in shorter words."""


def openrouter_error(status, code, message, headers=None, **metadata):
    """`ErrorResponse` of openrouter.ai/docs/api/reference/errors-and-debugging. Once the model starts, it is a 200."""
    return status, headers or {}, {"error": {"code": code, "message": message, "metadata": metadata}}


def openrouter_error_in_choice(code, message):
    """A choice may hold an `ErrorResponse` too: `OpenRouterChoice` in the reference of Koog's client, api.koog.ai."""
    choice = {"finish_reason": "error", "message": {"content": "Half a"}, "error": {"code": code, "message": message}}
    return 200, {}, {"choices": [choice]}


def _error(status, **fields):
    return status, {}, {"error": fields}


RATE_LIMITS = {
    # "Retry-After header" in OpenRouter's page on errors
    "openrouter": openrouter_error(
        402, 402, "Too much in flight", {"Retry-After": "0"}, limit_source="openrouter_in_flight_budget"
    ),
    "openrouter, inside a reply": openrouter_error(200, 429, "Rate limited"),
    # kimi.com/help/kimi-api/api-rate-limits: a 429, for which clients are told to back off by themselves
    "moonshot": _error(429, message="Too many requests"),
    # Model Studio's limit on tokens a minute, as its users have logged it, with the link to its page on errors
    "alibaba": _error(
        429,
        type="insufficient_quota",
        code="insufficient_quota",
        message="Allocated quota exceeded. See: https://www.alibabacloud.com/help/en/model-studio/error-code#token-limit",
    ),
}
EMPTY_ACCOUNTS = {
    # the response in github.com/mattvr/ShellGPT/issues/23
    "openai": _error(429, type="insufficient_quota", code="insufficient_quota", param=None, message="Quota exceeded"),
    # learn.microsoft.com/microsoft-cloud/dev/dev-proxy/concepts/openai-insufficient-quota
    "openai, a project's limit": _error(429, code="project_spend_limit_exceeded", message="Limit reached"),
    # the answer of Moonshot's support in forum.moonshot.ai/t/429-insufficient-balance/244
    "moonshot": _error(429, type="exceeded_current_quota_error", message="Quota exceeded"),
    # the status from docs.z.ai/api-reference/api-code, and the body as its users have logged it
    "z.ai": _error(429, code="1113", message="Insufficient balance"),
    # OpenRouter's page on errors: a 402 without Retry-After
    "openrouter": openrouter_error(402, 402, "Insufficient credits"),
    # the status and code from alibabacloud.com/help/en/model-studio/developer-reference/error-code
    "alibaba": _error(400, code="Arrearage", message="Access denied"),
}
