/* Prints the seconds that one MPI_Allreduce of COUNT floats takes, as the mean of ROUNDS after a first. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int count = atoi(argv[1]), rounds = atoi(argv[2]), rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    float *x = malloc(count * sizeof *x), *sum = malloc(count * sizeof *sum);
    for (int n = 0; n < count; n++)
        x[n] = (float)(n % 1000 + rank);
    double start = 0;
    for (int round = 0; round <= rounds; round++) {
        if (round == 1)
            start = MPI_Wtime();
        MPI_Allreduce(x, sum, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0)
        printf("%f\n", (MPI_Wtime() - start) / rounds);
    MPI_Finalize();
}
