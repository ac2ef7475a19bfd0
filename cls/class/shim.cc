// Binds the Rust class to Ceph's C++ SDK. It holds no logic of its own.

#include <dlfcn.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>

#include <rados/objclass.h>

#pragma GCC visibility push(default)
CLS_VER(1, 0)
CLS_NAME(lakehouse_offload)
#pragma GCC visibility pop

namespace {

struct Context {
  cls_method_context_t context;
  ceph::bufferlist *output;
};

using Method = int(Context *call, const char *input, size_t length);

template <Method method>
int adapt(cls_method_context_t context, ceph::bufferlist *input, ceph::bufferlist *output) {
  Context call{context, output};
  return method(&call, input->length() ? input->c_str() : "", input->length());
}

}  // namespace

// What Rust calls. No exception may unwind into it.
extern "C" {

int offload_read(void *call, int offset, int length, char *destination) try {
  ceph::bufferlist data;
  int result = cls_cxx_read(static_cast<Context *>(call)->context, offset, length, &data);
  if (result < 0) return result;
  if (data.length() > static_cast<unsigned>(length)) return -EIO;
  data.begin().copy(data.length(), destination);
  return data.length();
} catch (...) {
  return -EIO;
}

int offload_write(void *call, int offset, int length, const char *data) try {
  ceph::bufferlist bytes;
  bytes.append(data, length);
  return cls_cxx_write(static_cast<Context *>(call)->context, offset, length, &bytes);
} catch (...) {
  return -EIO;
}

int offload_remove(void *call) try {
  return cls_cxx_remove(static_cast<Context *>(call)->context);
} catch (...) {
  return -EIO;
}

int offload_output(void *call, const char *data, size_t length) try {
  static_cast<Context *>(call)->output->append(data, length);
  return 0;
} catch (...) {
  return -ENOMEM;
}

void offload_log(const char *message) { cls_log(0, "lakehouse_offload: %s", message); }

const char *offload_class_path() {
  Dl_info info;
  return dladdr(reinterpret_cast<void *>(&offload_class_path), &info) ? info.dli_fname : "";
}

Method offload_scan, offload_find_row, offload_write_rows;

}  // extern "C"

CLS_INIT(lakehouse_offload) {
  cls_handle_t handle;
  cls_method_handle_t method;
  cls_register("lakehouse_offload", &handle);
  cls_register_cxx_method(handle, "scan", CLS_METHOD_RD, adapt<offload_scan>, &method);
  cls_register_cxx_method(handle, "find_row", CLS_METHOD_RD, adapt<offload_find_row>, &method);
  cls_register_cxx_method(handle, "write_rows", CLS_METHOD_RD | CLS_METHOD_WR,
                          adapt<offload_write_rows>, &method);
}
