// The kernels as XLA FFI calls. __init__.py gives the arrays' shapes.
#include <sys/mman.h>

#include "attention.h"
#include "peak.h"
#include "products.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Integers = ffi::Buffer<ffi::S32>;
using Reals = ffi::Buffer<ffi::F32>;

static Threads* threads;  // never freed, since its threads outlive the program's end

template <class Body>
static void with_type(const ffi::AnyBuffer& array, Body body) {
  if (array.element_type() == ffi::F32)
    body(float());
  else if (array.element_type() == ffi::S8)
    body(int8_t());
  else
    body(Bf16());
}

template <class T>
static const T* data(const ffi::AnyBuffer& array) {
  return static_cast<const T*>(array.untyped_data());
}

template <class Matrices>
static void multiply_by(const ffi::AnyBuffer& x, const Matrices& matrices) {
  const int64_t inputs = x.dimensions().back(), all_rows = x.element_count() / inputs;
  const int64_t rows = x.element_type() == ffi::F32 ? rows_before_zeros(data<uint32_t>(x), all_rows, inputs)
                                                    : rows_before_zeros(data<uint16_t>(x), all_rows, inputs);
  clear_rows(matrices, rows, all_rows);
  if (!rows) return;
  if (x.element_type() == ffi::F32)
    products(*threads, data<float>(x), rows, inputs, matrices);
  else
    products(*threads, data<Bf16>(x), rows, inputs, matrices);
}

static ffi::Error call_products(ffi::AnyBuffer x, Integers layer, ffi::RemainingArgs stacks,
                                ffi::RemainingRets results) {
  const int64_t inputs = x.dimensions().back();
  with_type(*stacks.get<ffi::AnyBuffer>(0), [&](auto type) {
    using W = decltype(type);
    std::vector<Matrix<W>> matrices;
    for (size_t i = 0; i < stacks.size(); ++i) {
      ffi::AnyBuffer stack = *stacks.get<ffi::AnyBuffer>(i);
      int64_t outputs = stack.dimensions()[1],
              own = std::clamp<int64_t>(*layer.typed_data(), 0, stack.dimensions()[0] - 1);
      matrices.push_back({data<W>(stack) + own * outputs * inputs, (*results.get<Reals>(i))->typed_data(), outputs});
    }
    multiply_by(x, matrices);
  });
  return ffi::Error::Success();
}

static ffi::Error call_encoded_product(ffi::AnyBuffer x, Integers layer, ffi::AnyBuffer codes, ffi::AnyBuffer scales,
                                       ffi::Result<Reals> result) {
  const auto shape = codes.dimensions(), blocks = scales.dimensions();
  const int64_t own = std::clamp<int64_t>(*layer.typed_data(), 0, shape[0] - 1);
  const int64_t first_code = own * shape[1] * shape[2], first_scale = own * blocks[1] * blocks[2];
  if (scales.element_type() == ffi::U8) {
    const Mxfp4 weight{data<uint8_t>(codes) + first_code, data<uint8_t>(scales) + first_scale};
    multiply_by(x, EncodedMatrix<Mxfp4>{weight, result->typed_data(), shape[1]});
  } else {
    const Fp8 weight{data<int8_t>(codes) + first_code, data<float>(scales) + first_scale, shape[1] / blocks[1],
                     shape[2] / blocks[2]};
    multiply_by(x, EncodedMatrix<Fp8>{weight, result->typed_data(), shape[1]});
  }
  return ffi::Error::Success();
}

// Without `offsets`, `pages` has each entry's one page.
static ffi::Error call_attention(ffi::AnyBuffer queries, ffi::AnyBuffer keys, ffi::AnyBuffer values, Integers layer,
                                 Integers pages, Integers offsets, Integers starts, Integers lengths, Integers key_ends,
                                 Integers ahead, ffi::RemainingArgs scales, int64_t window, float scale,
                                 ffi::Result<Reals> output, ffi::Result<Reals> log_total) {
  const auto shape = queries.dimensions(), pool = keys.dimensions();
  const int64_t heads = pool[2], page_size = pool[3], key_dim = pool[4], value_dim = values.dimensions()[4];
  const int64_t query_dim = shape[3], group = shape[2] / heads, lines = shape[1] * group, blocks = parts(lines, kLines);
  const int64_t first_page = std::clamp<int64_t>(*layer.typed_data(), 0, pool[0] - 1) * pool[1];
  auto pages_of = [&](int64_t entry) -> Pages {
    if (!offsets.element_count()) return {pages.typed_data() + entry, 1, 0, pool[1], page_size, heads * page_size};
    const int64_t listed = pages.element_count();
    return {pages.typed_data(), listed, offsets.typed_data()[entry], pool[1], page_size, heads * page_size};
  };
  with_type(keys, [&](auto type) {
    using T = decltype(type);
    threads->run(shape[0] * heads * blocks, [&](int64_t task) {
      const int64_t entry = task / blocks / heads, head_index = task / blocks % heads, first = task % blocks * kLines;
      const int64_t slot = (first_page * heads + head_index) * page_size;
      const int64_t line = entry * heads * lines + head_index * group;
      auto scales_of = [&](int half) {
        return scales.empty() ? nullptr : scales.get<Reals>(half)->typed_data() + slot;
      };
      // clang-format off
      const Head<T> head{data<T>(keys) + slot * key_dim, data<T>(values) + slot * value_dim, scales_of(0), scales_of(1),
                         pages_of(entry), ahead.element_count() ? ahead.typed_data() + entry * shape[1] : nullptr,
                         query_dim, key_dim, value_dim, group, shape[2], window, scale,
                         starts.typed_data()[entry], lengths.typed_data()[entry], key_ends.typed_data()[entry]};
      // clang-format on
      const int64_t count = std::min(kLines, lines - first);
      float *mixed = output->typed_data() + line * value_dim, *totals = log_total->typed_data() + line;
      if (queries.element_type() == ffi::F32)
        attend<false>(head, first, count, data<float>(queries) + line * query_dim, mixed, totals);
      else
        attend<kCanPair<Bf16, T>>(head, first, count, data<Bf16>(queries) + line * query_dim, mixed, totals);
    });
  });
  return ffi::Error::Success();
}

// Linux gives memory zeroed when it is first touched, so a large cache costs neither time nor memory until it is used.
static ffi::Error call_zeros(ffi::Result<ffi::AnyBuffer> result) {
  char *const start = static_cast<char*>(result->untyped_data()), *const end = start + result->size_bytes();
  char *first = end, *last = end;  // of the memory that is left to Linux
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  char* const aligned = start + -reinterpret_cast<uintptr_t>(start) % kHugePage;
  const int64_t size = (end - aligned) / int64_t(kHugePage) * kHugePage;
  if (size > 0 && !madvise(aligned, size, MADV_DONTNEED)) {
    madvise(aligned, size, MADV_HUGEPAGE);
    first = aligned, last = aligned + size;
  }
#endif
  std::fill(start, first, 0);
  std::fill(last, end, 0);
  return ffi::Error::Success();
}

extern "C" void jaxllm_start(int count) { threads = new Threads(count); }

extern "C" int64_t jaxllm_peak_flops(bool bfloat16) {
  return bfloat16 ? peak_flops<kCanPair<Bf16, Bf16>>(*threads) : peak_flops<false>(*threads);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_products, call_products,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<Integers>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_zeros, call_zeros, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_encoded_product, call_encoded_product, ffi::Ffi::Bind()
    .Arg<ffi::AnyBuffer>().Arg<Integers>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<Reals>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_attention, call_attention, ffi::Ffi::Bind()
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
    .Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<Integers>()
    .RemainingArgs().Attr<int64_t>("window").Attr<float>("scale").Ret<Reals>().Ret<Reals>());
