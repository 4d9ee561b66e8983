package app;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;

/** Keeps 80 MB more of its Java heap at each step, and allocates nothing else. */
public final class Steps {
    public static void main(String[] arguments) throws IOException {
        List<byte[]> kept = new ArrayList<>();
        System.out.println("ready");
        while (System.in.read() != -1) {
            for (int i = 0; i < 8000; i++) kept.add(new byte[10000]);
            System.out.println("done");
        }
    }
}
