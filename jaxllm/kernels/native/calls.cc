// The kernels as XLA FFI calls. __init__.py gives the arrays' shapes.
#include "attention.h"
#include "logits.h"
#include "memory.h"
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

static Results results_in(ffi::Result<ffi::AnyBuffer> array) {
  return {array->untyped_data(), array->element_type() == ffi::BF16};
}

// An index out of range is clamped, as in XLA's own slices.
static int64_t layer_in(const ffi::AnyBuffer& stack, Integers layer) {
  return std::clamp<int64_t>(*layer.typed_data(), 0, stack.dimensions()[0] - 1);
}

template <class T>
static const T* of_layer(const ffi::AnyBuffer& stack, Integers layer) {
  const int64_t bytes = stack.size_bytes() / stack.dimensions()[0];
  return reinterpret_cast<const T*>(data<char>(stack) + layer_in(stack, layer) * bytes);
}

template <class X, class Weights>
static void multiply_typed(const ffi::AnyBuffer& x, const Weights& matrices) {
  using Bits = std::conditional_t<sizeof(X) == 4, uint32_t, uint16_t>;
  const int64_t inputs = x.dimensions().back(), all_rows = x.element_count() / inputs;
  const int64_t rows = rows_before_zeros(data<Bits>(x), all_rows, inputs);
  matrices.clear_rows(rows, all_rows);
  if (!rows) return;
  if constexpr (kHasVnni && sizeof(X) == 2 && std::is_same_v<Weights, Matrices<int8_t>>)
    if (matrices.each[0].row_sums) return int8_products(*threads, data<X>(x), rows, inputs, matrices);
  products(*threads, data<X>(x), rows, inputs, matrices);
}

template <class Weights>
static void multiply_by(const ffi::AnyBuffer& x, const Weights& matrices) {
  x.element_type() == ffi::F32 ? multiply_typed<float>(x, matrices) : multiply_typed<Bf16>(x, matrices);
}

static Activation activation_named(std::string_view name) {
  return name.empty() ? Activation::kNone : name == "silu" ? Activation::kSilu : Activation::kGelu;
}

// `arrays` are the stacks, then the scales of each if they hold codes, and then their row sums if x is to be quantized.
static ffi::Error call_products(ffi::AnyBuffer x, Integers layer, ffi::RemainingArgs arrays, std::string_view name,
                                ffi::RemainingRets results) {
  const size_t count = name.empty() ? results.size() : 2;
  const auto array = [&](size_t number) { return *arrays.get<ffi::AnyBuffer>(number); };
  const auto multiply = [&](auto type) {
    using W = decltype(type);
    Matrices<W> matrices{{}, activation_named(name)};
    for (size_t i = 0; i < count; ++i) {
      const Results result = results_in(*results.get<ffi::AnyBuffer>(name.empty() ? i : 0));
      Matrix<W> matrix{of_layer<W>(array(i), layer), result, array(i).dimensions()[1]};
      if (arrays.size() > count) {
        matrix.scales = of_layer<float>(array(count + i), layer);
        matrix.has_row_scales = array(count + i).dimensions()[1] > 1;
      }
      if (arrays.size() > 2 * count) matrix.row_sums = of_layer<int32_t>(array(2 * count + i), layer);
      matrices.each.push_back(matrix);
    }
    multiply_by(x, matrices);
  };
  array(0).element_type() == ffi::U8 ? multiply(Fp8()) : with_type(array(0), multiply);
  return ffi::Error::Success();
}

// `arrays` are the codes and the scales of each matrix in turn, with its zero points or global scale if it has those.
static ffi::Error call_quantized_products(ffi::AnyBuffer x, Integers layer, ffi::RemainingArgs arrays,
                                          std::string_view form, std::string_view name, ffi::RemainingRets results) {
  const bool is_mx = form == "MXFP4", is_nv = form == "NVFP4";
  if (!is_mx && !is_nv && form != "INT4" && form != "FP8")
    return ffi::Error::InvalidArgument("The CPU kernel does not know this form.");
  const Code code = is_mx || is_nv ? Code::kFp4 : form == "INT4" ? Code::kInt4 : Code::kFp8;
  const size_t count = name.empty() ? results.size() : 2, of_each = arrays.size() / count;
  std::vector<Quantized> weights(count);
  Matrices<Quantized> matrices{{}, activation_named(name)};
  for (size_t i = 0; i < count; ++i) {
    const auto part = [&](size_t number) { return *arrays.get<ffi::AnyBuffer>(i * of_each + number); };
    const ffi::AnyBuffer codes = part(0), scales = part(1);
    const int64_t outputs = codes.dimensions()[1], inputs = x.dimensions().back();
    const Scale of_floats = scales.element_type() == ffi::BF16 ? Scale::kBf16 : Scale::kFloat;
    // clang-format off
    weights[i] = {code, is_mx ? Scale::kPowerOfTwo : is_nv ? Scale::kFp8 : of_floats,
                  of_layer<uint8_t>(codes, layer), of_layer<char>(scales, layer),
                  outputs, inputs, outputs / scales.dimensions()[1], inputs / scales.dimensions()[2]};
    // clang-format on
    if (is_nv)
      weights[i].global_scale = *of_layer<float>(part(2), layer);
    else if (of_each > 2)
      weights[i].zero_points = of_layer<int8_t>(part(2), layer);
    matrices.each.push_back({&weights[i], results_in(*results.get<ffi::AnyBuffer>(name.empty() ? i : 0)), outputs});
  }
  multiply_by(x, matrices);
  return ffi::Error::Success();
}

// Without `offsets`, `pages` has each entry's one page. Without `firsts`, each entry has a row of the queries.
static ffi::Error call_attention(ffi::AnyBuffer queries, ffi::AnyBuffer keys, ffi::AnyBuffer values, Integers layer,
                                 Integers pages, Integers offsets, Integers starts, Integers lengths, Integers key_ends,
                                 Integers ahead, Integers firsts, ffi::RemainingArgs scales, int64_t window,
                                 float scale, ffi::Result<ffi::AnyBuffer> output, ffi::Result<Reals> log_total) {
  const auto shape = queries.dimensions(), pool = keys.dimensions();
  const int64_t heads = pool[2], page_size = pool[3], key_dim = pool[4], value_dim = values.dimensions()[4];
  const int64_t query_dim = shape[3], query_heads = shape[2], group = query_heads / heads, tokens = shape[0] * shape[1];
  const int64_t first_page = layer_in(keys, layer) * pool[1];
  auto pages_of = [&](int64_t entry) -> Pages {
    if (!offsets.element_count()) return {pages.typed_data() + entry, 1, 0, pool[1], page_size, heads * page_size};
    const int64_t listed = pages.element_count();
    return {pages.typed_data(), listed, offsets.typed_data()[entry], pool[1], page_size, heads * page_size};
  };
  struct Task {
    int64_t entry, token, head, first, count;  // the entry's first token, and some lines of one KV head
  };
  std::vector<Task> tasks;
  int64_t covered = 0;
  auto pad_until = [&](int64_t token) {
    (results_in(output) + covered * query_heads * value_dim).clear((token - covered) * query_heads * value_dim);
    std::fill(log_total->typed_data() + covered * query_heads, log_total->typed_data() + token * query_heads, kMasked);
  };
  for (int64_t entry = 0; entry < int64_t(starts.element_count()); ++entry) {
    const int64_t token = firsts.element_count() ? firsts.typed_data()[entry] : entry * shape[1];
    const int64_t length = std::min<int64_t>({lengths.typed_data()[entry], shape[1], tokens - token});
    if (length <= 0 || token < covered) continue;
    pad_until(token);
    covered = token + length;
    for (int64_t head = 0; head < heads; ++head)
      for (int64_t first = 0; first < length * group; first += kLines)
        tasks.push_back({entry, token, head, first, std::min(kLines, length * group - first)});
  }
  pad_until(tokens);
  with_type(keys, [&](auto type) {
    using T = decltype(type);
    threads->run(tasks.size(), [&](int64_t number) {
      const Task task = tasks[number];
      const int64_t entry = task.entry, first = task.first, count = task.count;
      const int64_t slot = (first_page * heads + task.head) * page_size;
      const int64_t line = task.token * query_heads + task.head * group;
      auto scales_of = [&](int half) {
        return scales.empty() ? nullptr : scales.get<Reals>(half)->typed_data() + slot;
      };
      // clang-format off
      const Head<T> head{data<T>(keys) + slot * key_dim, data<T>(values) + slot * value_dim, scales_of(0), scales_of(1),
                         pages_of(entry), ahead.element_count() ? ahead.typed_data() + task.token : nullptr,
                         query_dim, key_dim, value_dim, group, query_heads, window, scale,
                         starts.typed_data()[entry], key_ends.typed_data()[entry]};
      // clang-format on
      const Results mixed = results_in(output) + line * value_dim;
      float* const totals = log_total->typed_data() + line;
      if (queries.element_type() == ffi::F32)
        attend<false>(head, first, count, data<float>(queries) + line * query_dim, mixed, totals);
      else
        attend<kCanPair<Bf16, T>>(head, first, count, data<Bf16>(queries) + line * query_dim, mixed, totals);
    });
  });
  return ffi::Error::Success();
}

// `arrays` are the pools, whose own memory the results are, and then the tokens for each.
// A token whose page or slot is out of range is dropped.
static ffi::Error call_write(Integers layer, Integers pages, Integers slots, ffi::RemainingArgs arrays,
                             ffi::RemainingRets pools) {
  threads->run(pools.size(), [&](int64_t number) {  // since the first touch of a page is slow
    const ffi::AnyBuffer pool = **pools.get<ffi::AnyBuffer>(number);
    const ffi::AnyBuffer tokens = *arrays.get<ffi::AnyBuffer>(pools.size() + number);
    const auto shape = pool.dimensions();
    const int64_t heads = shape[2], page_size = shape[3], bytes = tokens.size_bytes() / pages.element_count() / heads;
    const int64_t first_page = layer_in(pool, layer) * shape[1];
    for (int64_t token = 0; token < int64_t(pages.element_count()); ++token) {
      const int64_t page = pages.typed_data()[token], slot = slots.typed_data()[token];
      if (page < 0 || page >= shape[1] || slot < 0 || slot >= page_size) continue;
      char* to = static_cast<char*>(pool.untyped_data()) + ((first_page + page) * heads * page_size + slot) * bytes;
      for (int64_t head = 0; head < heads; ++head, to += page_size * bytes)
        std::memcpy(to, data<char>(tokens) + (token * heads + head) * bytes, bytes);
    }
  });
  return ffi::Error::Success();
}

static ffi::Error call_summary(Reals logits, ffi::Result<Integers> best, ffi::Result<Reals> log_total) {
  const int64_t size = logits.dimensions().back();
  threads->run(best->element_count(), [&](int64_t row) {
    summarise(logits.typed_data() + row * size, size, best->typed_data()[row], log_total->typed_data()[row]);
  });
  return ffi::Error::Success();
}

static ffi::Error call_zeros(ffi::Result<ffi::AnyBuffer> result) {
  zero_lazily(static_cast<char*>(result->untyped_data()), result->size_bytes());
  return ffi::Error::Success();
}

extern "C" void jaxllm_start(int count) {
  threads = new Threads(count);
  keep_freed_memory();
}

extern "C" int jaxllm_has_vnni() { return kHasVnni; }

extern "C" int64_t jaxllm_peak_flops(bool bfloat16) {
  return bfloat16 ? peak_flops<kCanPair<Bf16, Bf16>>(*threads) : peak_flops<false>(*threads);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_summary, call_summary, ffi::Ffi::Bind().Arg<Reals>().Ret<Integers>().Ret<Reals>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_zeros, call_zeros, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_products, call_products, ffi::Ffi::Bind()
    .Arg<ffi::AnyBuffer>().Arg<Integers>().RemainingArgs().Attr<std::string_view>("activation").RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_quantized_products, call_quantized_products, ffi::Ffi::Bind()
    .Arg<ffi::AnyBuffer>().Arg<Integers>().RemainingArgs()
    .Attr<std::string_view>("form").Attr<std::string_view>("activation").RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_write, call_write, ffi::Ffi::Bind()
    .Arg<Integers>().Arg<Integers>().Arg<Integers>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_attention, call_attention, ffi::Ffi::Bind()
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
    .Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<Integers>().Arg<Integers>()
    .Arg<Integers>().RemainingArgs().Attr<int64_t>("window").Attr<float>("scale").Ret<ffi::AnyBuffer>().Ret<Reals>());
