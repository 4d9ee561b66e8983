import java.util.ArrayList;
import java.util.List;
import java.util.zip.Inflater;

/** Keeps 3000 Inflaters, each of which holds some of zlib's memory. */
public class Inflaters {
    static final List<Inflater> kept = new ArrayList<>();

    public static void main(String[] arguments) throws Exception {
        while (kept.size() < 3000) kept.add(new Inflater());
        System.out.println("ready");
        System.in.read();
    }
}
