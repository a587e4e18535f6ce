#include "harness/parallel/loader.hpp"

#include "reference/layers.hpp"

namespace isograd {

Loader::Loader(const Context& context, const ContextParallel& cp)
    : context_(context), cp_(cp), data_(context.workload) {
  const ModelDims& dims = context.model.dims;
  if (!dims.is_llama()) return;
  const at::Tensor angles = reference::rope_angles(dims, context.workload.seq_len).squeeze(1);
  cos_ = angles.cos().mul_(dims.rope.gain).to(context.master());
  sin_ = angles.sin().mul_(dims.rope.gain).to(context.master());
}

std::vector<Pass> Loader::passes(int step, double loss_scale) const {
  const int64_t global = data_.loss_tokens(step, {0, context_.workload.batch});
  const int64_t seq_len = context_.workload.seq_len;
  std::vector<Pass> passes;
  for (const Range& rows : context_.plan.rows) {
    const reference::Batch batch = data_.rows(step, rows);
    context_.policies->before_cut(batch);
    const auto index = static_cast<int>(passes.size());
    const double weight = loss_scale * context_.policies->loss_weight({index, data_.loss_tokens(step, rows), global});
    const Range whole{rows.begin * seq_len, rows.end * seq_len};
    const at::Tensor positions = cp_.own_part(batch.positions);
    const auto turns = [&](const at::Tensor& table) {
      return table.defined()
                 ? table.index_select(
                       0, context_.workload.packing ? positions : positions.narrow(0, 0, context_.plan.row_length()))
                 : table;
    };
    const at::Tensor counted =
        batch.targets.ne(reference::ignored_target).index_select(1, reference::indices_of(context_.plan.positions));
    passes.push_back({step,
                      whole,
                      {index, cp_.own_part(reference::indices_of({whole}).view({-1, seq_len}))},
                      cp_.own_part(batch.inputs),
                      cp_.own_part(batch.targets),
                      positions,
                      turns(cos_),
                      turns(sin_),
                      cp_.visible_keys(batch.starts),
                      counted.sum().item<int64_t>(),
                      weight,
                      weight * static_cast<double>(global)});
  }
  return passes;
}

}  // namespace isograd
