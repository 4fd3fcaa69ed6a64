def scratch_bytes(device_type, func, args, kwargs, result):
    return 0
