// Two MPI ranks exchange the edges of a grid, and relax it: ranks send|put STEPS
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIDE = 128 };
static double grid[SIDE + 1][SIDE];

int main(int argc, char **argv) {
    int rank, puts = !strcmp(argv[1], "put"), steps = atoi(argv[2]);
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_create(grid[0], sizeof grid[0], sizeof(double), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    double began = MPI_Wtime();
    for (int step = 0; step < steps; step++) {
        grid[SIDE / 2][SIDE / 2] = rank + 1;
        if (puts) {
            MPI_Win_fence(0, window);
            MPI_Put(grid[1], SIDE, MPI_DOUBLE, !rank, 0, SIDE, MPI_DOUBLE, window);
            MPI_Win_fence(0, window);
        } else {
            MPI_Sendrecv(grid[1], SIDE, MPI_DOUBLE, !rank, 0, grid[0], SIDE, MPI_DOUBLE, !rank, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        for (int y = 1; y < SIDE; y++)
            for (int x = 1; x < SIDE - 1; x++)
                grid[y][x] = (grid[y - 1][x] + grid[y + 1][x] + grid[y][x - 1] + grid[y][x + 1]) / 4;
    }
    if (rank == 0)
        printf("%d operations, %f a second\n", steps, steps / (MPI_Wtime() - began));
    MPI_Win_free(&window);
    MPI_Finalize();
}
