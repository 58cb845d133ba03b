"""The client's calls in the form that the published callers use, over bytearrays."""

import ctypes

import eic

SUCCESS = eic.StatusCode.SUCCESS
PARTIAL = eic.StatusCode.PARTIAL_FAILED
MISSING = eic.StatusCode.KEY_NOT_EXIST
FAILED = eic.StatusCode.FAILED


def vector(names):
    keys = eic.StringVector()
    keys.extend(names)
    return keys


def io_buffers(arrays, registered=False):
    buffers = eic.IOBuffers()
    for array in arrays:
        address = ctypes.addressof((ctypes.c_char * len(array)).from_buffer(array))
        buffers.append(address, len(array), registered)
    return buffers


def mset(client, values, **fields):
    arrays = [bytearray(value) for value in values.values()]
    status, outcome = client.mset(vector(values), io_buffers(arrays), eic.SetOption(**fields))
    return status, outcome.status_codes


def mget(client, sizes, **fields):
    arrays = [bytearray(size) for size in sizes.values()]
    status, _, outcome = client.mget(vector(sizes), eic.GetOption(**fields), io_buffers(arrays))
    return status, outcome.status_codes, arrays


def mget_allocating(client, names, **fields):
    status, values, outcome = client.mget(vector(names), eic.GetOption(**fields), None)
    return status, outcome.status_codes, [value.encode() for value in values]


def mexist(client, names, **fields):
    status, outcome = client.mexist(vector(names), eic.ExistOption(**fields))
    return status, outcome.status_codes


def mdel(client, names, **fields):
    status, outcome = client.mdel(vector(names), eic.DelOption(**fields))
    return status, outcome.status_codes
