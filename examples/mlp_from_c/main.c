// Runs the network that export.py trained. Neither Python, JAX nor kiln is needed any more.
#include <stdio.h>

#include "mlp.h"

static _Alignas(MLP_WORKSPACE_ALIGNMENT) char workspace[MLP_WORKSPACE_BYTES];

int main(void) {
  const float points[4][2] = {{0, 0}, {0.5f, -0.5f}, {1.2f, 0}, {-1, 1}};
  float inside[4];
  mlp(&points[0][0], inside, workspace);
  for (int n = 0; n < 4; n++)
    printf("(%4.1f, %4.1f) is %s\n", points[n][0], points[n][1], inside[n] > 0.5 ? "inside" : "outside");
}
