"""The upstream names that the hook, its detection and its probe share."""

FIX = "eagle3-hybrid-kv"
CREATOR = "KvCacheCreator"
RESOLVER = "get_kv_cache_manager_cls"
ALLOCATION = "_create_one_model_draft_kv_cache_manager"
TRANSCEIVER = "_cache_transceiver_config"
V2_CHECKS = (
    "_validate_or_fallback_kv_cache_manager_v2",  # from rc25
    "_fallback_if_unsupported_kv_cache_manager_v2",
)
