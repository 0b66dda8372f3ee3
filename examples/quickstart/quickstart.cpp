// Two ranks fit a two-layer network to y = sin(x0) * x1, with everything sharded.
#include <fmt/core.h>

#include <Eigen/Core>
#include <random>
#include <shardopt/interop/eigen.hpp>
#include <shardopt/shardopt.hpp>

namespace so = shardopt;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using so::eigen::matrix;

int main() try {
  so::Model model;  // Names and shapes only. A unit is what is used together.
  const so::UnitId hidden = model.add_unit("hidden");
  const so::UnitId output = model.add_unit("output");
  const so::ParamId w1 = model.add_param(hidden, "hidden.weight", {3, 256});
  const so::ParamId w2 = model.add_param(output, "output.weight", {256, 1});

  so::run_ranks(2, [&](so::Group& group) {
    std::mt19937 random(static_cast<unsigned>(group.rank()));
    const auto noise = [&](int rows, int columns, float spread) -> Matrix {
      std::normal_distribution<float> normal(0, spread);
      return Matrix::NullaryExpr(rows, columns, [&] { return normal(random); });
    };

    so::Options options;
    options.adam.lr = 0.01;
    options.schedule = so::schedule::cosine(10, 500);
    options.max_grad_norm = 1.0;
    so::Optimizer<so::Stage3, so::Fp32> opt(group, model, options);
    const Matrix first = noise(3, 256, 0.5F);
    const Matrix second = noise(256, 1, 0.05F);
    opt.set_weight(w1, so::eigen::view(first));  // Rank 0's values win.
    opt.set_weight(w2, so::eigen::view(second));

    for (int step = 0; step <= 500; ++step) {
      Matrix x = noise(64, 3, 1);  // Each rank has its own batch.
      x.col(2).setOnes();
      const Matrix y = x.col(0).array().sin() * x.col(1).array();

      auto f1 = opt.forward(hidden);  // A lease gathers its unit's weights.
      const Matrix h = x.lazyProduct(matrix(f1.weight(w1))).cwiseMax(0);
      f1.end();
      auto b2 = opt.backward(output);  // This kind also takes gradients.
      const Matrix error = h.lazyProduct(matrix(b2.weight(w2))) - y;
      matrix(b2.grad(w2)) += h.transpose().lazyProduct(error) / 64;
      const Matrix dh = error.lazyProduct(matrix(b2.weight(w2)).transpose()) / 64;
      b2.end();  // Starts the reduction. A lease also ends with its scope.
      auto b1 = opt.backward(hidden);
      matrix(b1.grad(w1)) += x.transpose().lazyProduct(dh.cwiseProduct(h.cwiseSign()));
      b1.end();
      opt.step();

      const double loss = group.sum(error.squaredNorm() / 64) / group.size();
      if (group.rank() == 0 && step % 100 == 0) fmt::print("step {:3}  loss {:.4f}\n", step, loss);
    }
  });
} catch (const so::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
